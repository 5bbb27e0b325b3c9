"""Building, storing, locating and verifying suites."""
