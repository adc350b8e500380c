"""The `countihc` command and its subcommands."""
