"""What the commands share. Nothing here imports torch until a command runs."""
