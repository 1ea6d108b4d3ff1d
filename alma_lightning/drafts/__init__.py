"""From a table to a first config, for `alma init`."""
