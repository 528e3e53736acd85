"""The `meridian` command. Each command has a module here that runs it, and one in `flags`."""
