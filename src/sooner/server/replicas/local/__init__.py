"""Replicas on this machine, as child processes. They open no port, whereas Ray's listen on every interface."""
