"""The subcommands of `cute-bench`, and the options that they share."""
