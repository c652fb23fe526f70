"""`locate`'s side outside the programs: start them, pair their modules, and turn B's measures into findings."""
