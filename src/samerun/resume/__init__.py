"""The driver of `resume`: it starts a job, kills it, restarts it, and judges what it saved."""
