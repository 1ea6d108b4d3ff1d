"""A model in use learns from later cases, and follows their audits."""
