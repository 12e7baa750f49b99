"""From launches to results: `launch` has a launch's figures, `work` what it did, and `cell` a case's figure."""
