"""Our own study of the selection failure. README.md has its findings."""
