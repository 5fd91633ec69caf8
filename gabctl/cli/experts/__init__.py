"""`gabctl experts` and its subcommands."""
