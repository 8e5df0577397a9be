"""The trainer: loop, validation and run folder. Private, apart from `ampkit.Recipe`."""
