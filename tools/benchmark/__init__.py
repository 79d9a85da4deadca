"""SteadyTune beside a plain loop and diffusers' scripts, on one machine. See docs/performance.md."""
