"""From the data's profile, the machine's speed and a request to a Plan. Start at planner.py."""
