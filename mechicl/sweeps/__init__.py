"""Many runs at once: studies, the jobs that train them, and their tables."""
