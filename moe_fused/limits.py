"""The size limits and numerical thresholds that both backends share."""

MASKED_LOGIT_THRESHOLD = -8192.0  # a logit at or below this masks its expert for that token
MIN_NODE_MASS = 1e-12  # a tree node with less mass adds no variation
PROFILE_DERIVATIVE_OFFSET = 1e-6  # the Takagi profile's derivative at x is the mean of those at x ± this
MAX_PROB = 1.01  # in `takagi(probs)`, a larger value makes its token invalid
ORTHONORMAL_TOLERANCE = 1e-4  # on each entry of UᵀU − I: fp32 rounding passes, a cast to 16 bits does not
COMPLETED_BASIS_PADDING = 4  # columns of zeros after `Projection.frame`, where the kernels keep a counter
# `QuantileBalancer`'s bins are uniform in sign(d) · log₂(1 + |d| / MARGIN_RESOLUTION), from -MARGIN_LOG_RANGE to
# MARGIN_LOG_RANGE, where d is a margin minus its expert's bias. They span |d| ≤ 2.
MARGIN_RESOLUTION = 2.0**-32
MARGIN_LOG_RANGE = 33.0
# A score equal to the cutoff gets d = -MARGIN_OF_TIE · |cutoff|, about one fp32 ulp. With d = 0, an expert that is
# overloaded through ties, as of saturated sigmoids, would keep its bias.
MARGIN_OF_TIE = 2.0**-24

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_RANK = 256
MAX_DEPTH = 5
MAX_GROUPS = 64
MAX_BINS = 4096
