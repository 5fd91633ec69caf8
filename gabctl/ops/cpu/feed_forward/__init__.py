"""The feed-forward layer, dense or as a mixture of experts."""

from gabctl.ops.cpu.feed_forward.layer import feed_forward, mixture
