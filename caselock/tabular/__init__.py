"""Models of tabular inputs. They take arrays and frames, and do not depend on a workspace."""

from caselock.tabular.learners import Learner, Model, cross_validate_auc, fit

__all__ = ["Learner", "Model", "cross_validate_auc", "fit"]
