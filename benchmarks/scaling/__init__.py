"""Every command and flow at its usual size and at ten times that.

Each area's module has `jobs(folder, scale)`, which writes the inputs and yields the jobs in order.
"""
