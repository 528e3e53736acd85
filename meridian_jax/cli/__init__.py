"""The `meridian` command: one thin file of absl flags a command."""
