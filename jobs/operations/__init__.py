"""Once: identity, policy, leases, the guard and recovery."""
