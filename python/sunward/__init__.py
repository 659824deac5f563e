"""`sunward.client` submits and follows jobs. `sunward.checkpoint` is for use inside one."""
