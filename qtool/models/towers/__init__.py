"""The vision towers that qtool knows. An architecture names one in each variant that has it."""
