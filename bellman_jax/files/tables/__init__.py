"""Tables of transitions, as spreadsheets save them."""
