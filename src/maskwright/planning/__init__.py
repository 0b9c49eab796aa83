"""From the data's profile and a budget to a Plan."""
