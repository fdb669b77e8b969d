"""WGSL templates. Each opens with its data layout and what one invocation owns."""
