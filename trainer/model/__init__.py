"""The networks of a run: adapters, quantisation, offloading and compiling."""
