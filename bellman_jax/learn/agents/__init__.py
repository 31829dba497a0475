"""What agents share: the episode loop, policies, exploration and the value of a next state."""
