"""A classic Transformer run from its weights, so that a run can resume at a patch."""
