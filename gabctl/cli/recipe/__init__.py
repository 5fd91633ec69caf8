"""`gabctl recipe` and its subcommands."""
