"""Running a schedule on this target."""
