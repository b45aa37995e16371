"""The omics steps that read and write files: ingestion, pathway scores, evaluation and discovery."""
