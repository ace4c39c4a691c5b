"""Every limit on size, count and time. The proto file and docs/operations.md list them."""

SECOND_MS = 1000
HOUR_MS = 3600 * SECOND_MS
DAY_MS = 24 * HOUR_MS

MAX_NAME_LENGTH = 128
MIN_ARMS = 2
MAX_ARMS = 10_000
MAX_ARM_NAME_BYTES = 256
MAX_PAYLOAD_BYTES = 16 * 1024
MAX_EXPERIMENT_BYTES = 2 * 1024 * 1024
MAX_DESCRIPTION_BYTES = 1024
MAX_METRICS = 8
MAX_METRICS_TIMES_ARMS = 10_000
MAX_ATTRIBUTES = 8
MAX_ARMS_WITH_SEGMENTS = 100
MAX_VALUES = 200  # told apart, of one attribute
MAX_VALUE_BYTES = 256
MAX_VALUES_SHOWN = 20  # of one attribute, in an audit
MAX_SEGMENT_ARMS_SHOWN = 8000  # in all, so that an audit fits one message

# Sums, squares and scaled values of such numbers stay far from overflow.
MAX_MAGNITUDE = 1e15
MIN_SCALE = 1e-15

MIN_WINDOW_MS = SECOND_MS
MAX_WINDOW_MS = 90 * DAY_MS
MIN_HALF_LIFE_MS = SECOND_MS
MAX_DURATION_MS = 3650 * DAY_MS
EARLY_DAYS_MS = 14 * DAY_MS  # the longest that a winner waits for late rewards and refunds

# Without `log_retention` the log keeps its latest events, and all that are younger than this.
MAX_LOGGED_EVENTS = 5_000_000
MIN_LOG_AGE_MS = 2 * DAY_MS

MIN_WEIGHT, MAX_WEIGHT = 1e-6, 1e6

MAX_UNIT_BYTES = 1024
MAX_IDS_PER_PERSON = 1000
MAX_EXPERIMENTS_PER_LINK = 1000
MAX_UNITS_LOOKED_UP = 10_000
MAX_EVENT_BYTES = 128
MAX_LISTENERS = 1000  # the rewards and metrics that name one event
MAX_REQUEST_ID_BYTES = 128
REQUEST_ID_TTL_MS = 65 * SECOND_MS
MAX_EVENT_ID_BYTES = 128
MAX_REPORTS_PER_DECISION = 1000
MAX_EXCLUDED_ARMS = 1000
MAX_EXCLUDED_BYTES = 16_000  # so that 200 selections fit one message

MAX_BATCH_ITEMS = 10_000
MAX_MESSAGE_BYTES = 4 * 1024 * 1024
MAX_JSON_VALUES = 200_000  # of one request; room for 20 in each item of a full batch
MAX_ITEM_ERROR_BYTES = 400  # so that a batch whose items all fail fits one message

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000

MAX_ACTOR_BYTES = 128
MAX_CHANGES_KEPT = 1000
# With these, a page of changes fits one message.
MAX_CHANGES_PER_PAGE = 100
MAX_CHANGED_FIELDS = 30
MAX_CHANGED_VALUE_BYTES = 200

MAX_QUEUED_BYTES = 64 * 1024 * 1024
BYTES_PER_ITEM = 500  # what an item of a batch and its result take in memory, roughly
MAX_READS_AT_ONCE = 8  # of one connection's requests
MAX_SENDING_SECONDS = 20
SHUTDOWN_GRACE_SECONDS = 5  # for the calls in flight
MAX_OPEN_STREAMS = 256
MAX_QUEUED_AUDITS = 64
MAX_EXPERIMENTS_IN_METRICS = 200
MAX_MESSAGE_AGE_MS = DAY_MS  # of one that the webhook has not taken
