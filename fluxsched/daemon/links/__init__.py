"""The connections to a job manager or a scheduler. It imports no sibling."""
