"""What every folder shares: errors, enums, units, limits, checks of single values, and array types."""
