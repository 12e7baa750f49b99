"""What each metric is, and how a launch's raw files give its figures."""
