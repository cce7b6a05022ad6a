"""All that talks to Ray, and nothing else.

A command holds a `Connection`, asks it for a `Placement`, and hands work to `workers` (Ray Train), `tuner` (Ray Tune)
or `model_pool` (Ray Data). Events come back through a `Mailbox`.
"""
