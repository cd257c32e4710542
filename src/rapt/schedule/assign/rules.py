"""The constants that the kernels and their host version share. Costs are in keys."""

# What a tile costs beyond its visible keys: loading queries, filling the pipeline and storing the result.
TILE_OVERHEAD = 64
# A tile that sees no key only stores zeros.
BLIND_TILE_COST = 16

# So that its arithmetic fits int32, the parallel policy counts at most MAX_KEYS keys of a request, and halves all costs
# until their sum is at most MAX_WORK.
MAX_KEYS = 2**28
MAX_WORK = 2**29 - 1

# A request's tiles count as equal if they differ by at most 1 / FLAT_SPREAD of its keys.
FLAT_SPREAD = 8
# With fewer than this many of a request's pairs to a mean load, all, half or a quarter of its tiles stay single.
ALL_SINGLE_BELOW = 3
HALF_SINGLE_BELOW = 8
QUARTER_SINGLE_BELOW = 32
# A short request's singles share keys with no other tile, so only every fourth such request gives up its quarter.
SHORT_REQUEST_TILES = 16

# Buckets are filled to 1 / CAP_MARGIN over the mean load. A tighter cap takes more rounds.
CAP_MARGIN = 48
# The cap starts no lower than every SAMPLE_STEP-th of the first SAMPLED_ITEMS items. That is one in each 32 bytes of
# the list, so reading them also brings it into L1 for the rounds.
SAMPLED_ITEMS = 4096
SAMPLE_STEP = 8
# The last MATCHED_LAYERS layers are matched to buckets by load, if their items exceed 1 / MATCHED_SHARE of the cap.
MATCHED_LAYERS = 2
MATCHED_SHARE = 24
# With two or three layers and at most 1 / STUB_SHARE of another, the buckets that must take the extra item sit out the
# first round if even the lightest items would put them over the cap. They then get only the lightest.
STUB_SHARE = 4

# The parallel policy hands over to the greedy rule up to this many tiles, unless each can have a bucket to itself.
FEW_TILES = 128
