"""The one loop: schedule, draft, plan, forward, verify, commit, observe."""
