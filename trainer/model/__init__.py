"""The networks of a run, and what makes them smaller or faster: quantising, offloading, routing and compiling."""
