"""Lets one worker pass the proxy's instructions on to a group of others, and merge the answers."""
