"""From a case's inputs to its decision, and to the lists of the outbox."""
