-- Every text format that the scripts read or write. Its twin, store/protocol.py, describes them.
--
-- Lua's own conversion keeps only 14 digits, so numbers are written with %d or %.17g. Each constant
-- is a plain literal with a comma after it, for the linker to put in place of its uses. The
-- linker, __init__.py, adds those that Python needs too.
local protocol = {
  -- What starts an item.
  ANYONE = '-', UNIT = '@', ARM = '!', REFUSED = 'x', EXCLUDING = '~', REQUEST = '?',
  AGED = '<', TRACKED = '+', LOOKUP = '&',
  NO_ID = '?', -- in the place of a unit's hash
  OTHER = '*', -- in a context, the value that the rest share
  -- What starts an answer's token.
  BY_POLICY = 'p', BY_BOTH = 'b', BY_CHANCE = 'u',
  BY_LOT = 't', BESIDE_LOT = 'T', AMONG = '*', -- after the arm, before a lot's size unless it is 2
  BY_RANDOM_POLICY = 'P', BESIDE_RANDOM_POLICY = 'U', STICKY = 's', FORCED = 'f', STAND_IN = 'e',
  RECORDED = 'R', DUPLICATE = 'D', LATE = 'L', IGNORED = 'I', LOST = 'n', TOO_MANY = 'm',
  CANCELLED = 'C', KEPT = 'K', NOT_ENROLLED = 'o', LINKED = 'J', CROWDED = 'M',
  -- What starts an answer to any but selections, and the whole answer to a reused request id.
  RECEIPTS = 'r', REUSED = 'reused',

  -- For string.format.
  STAMP = '%d,%s', -- time, nonce
  DECISION = '%s,%d,%d,%d%s', -- stamp, round, arm, kind, values
  ORIGIN = '@%s%s', -- a decision's time and values, after a logged reward or cancel
  CHANCE = '~%.15g', -- a pull's arm's, in a draw by weights
  EXCLUSIONS = ':%d:%s', -- group and arms, after a pull's letter and arm
  DECISIONS_HEADER = '%s,%d %s', -- stamp, rounds before, odds
  RECEIPT = ',%d,%.17g', -- observations and mean, after the outcome and the arm
  MEMO_HEADER = '%d %s%s %d ', -- time, ANSWERS_VERSION, fingerprint, is whole
  ANSWERS_VERSION = '2:', -- raise it with any change to an answer's tokens
  TIMED = '%d %d', -- a time, and a number that lasts for a while from then
  RECORD = '%d,%15d,%15d,%24.17g,', -- is active, pulls, observations, sum
  POSITION = '%d-%d', -- rounds, events
  MARK = '%d %d-%d', -- time, rounds, events
  DECISIONS_ENTRY = 'd %s %s', -- stamp, odds
  REWARDS_ENTRY = 'r %d', -- time
  WORKINGS = '%.17g,%d,%s,%s,%s', -- worth, measure, the value sent, the earlier sum, event
  CANCELS_ENTRY = 'x %d', -- time
  CHANGE_ENTRY = 'c %d %s', -- time, change
  HISTORY_ENTRY = '%d %s', -- time, the rest as in definitions.py
  BUCKET = '%d %d %d %d', -- first round, start, end, stretch
  CELL_NAME = '%d %d %d', -- first round, arm, kind
  CELL = '%d %d %.17g %.17g', -- pulls, observations, sum, squares
  SLOT = '%d,%d,%d,%.17g,%.17g', -- its end, and then as a cell
  MERGE = '%d %d %d', -- the two buckets' first rounds, the next arm to move
  REPORTS = '%d %d %s %s', -- the decision's time, how many reports, their sums, their events
  REPORTS_SUM = '%d=%.17g;', -- measure, sum
  TRACE = '%05x', TRACES = 1048576, -- what is kept of a nonce: its remainder by so many
  -- The names of fields, each by an arm, a group, a measure, a word, a round or a change.
  EXTRAS_FIELD = 'extras:%d', GROUP_FIELD = 'group:%d', LATE_FIELD = 'late:%d',
  HISTORY_FIELD = 'recorded:%d', REPLACED_FIELD = 'replaced:%d', COUNTS_FIELD = 'counts:%d',
  UNMEASURED_FIELD = 'unmeasured:%d', EARNERS_FIELD = 'earners:%d:%d', -- by measure and arm
  CANCELLED_FIELD = 'c%d', DEFAULTED_FIELD = 'd%d', TRACES_FIELD = 't%d', HOLDERS = '#',
  WITHDRAWN = '!', -- after a request id
  ALIASES = '*', -- after a person, in the field of their list
  ALIAS = '>', -- before a person, in an alias's field
  VALUE_FIELD = '%d %s', SEGMENT = '%d/%s', -- attribute, and its value or that value's number

  -- For `read`, with what they capture where that differs from the above.
  READ_UNITS = '@([^"=]+)', -- each unit among the jobs, but those with exclusions
  READ_REWARD_ITEM = '^(.)([^=]*)=([^=]*)=?(%d*)=?(.*)$', -- sign, target, reward, measure, event
  READ_AGED_TARGET = '^(%d+).(.*)$', -- age, unit
  READ_CANCEL_ITEM = '^(.)([^=]*)(=?)$', -- sign, target, whether only if it was given once
  READ_LINK_ITEM = '^.([^=]*)=.(.*)$', -- unit, alias
  READ_ALIAS = '^>(.+)$', READ_ALIASES = ' (%S+)', READ_ALIASES_FIELD = '^(.*)%*$',
  READ_EXCLUDING_ITEM = '^.([^:]*):(%d+):(%d+):(.*)$', -- unit, set, stand-in, arms
  READ_CONTEXT_ITEM = '^.([^=]*)=(.*)$', -- context, item
  -- Stamp, time, the start of a logged reward, round, arm, kind, values.
  READ_DECISION = '^((%d+),%d+),((%d+),(%d+),)(%d+)(/?%x*)$',
  READ_DECISION_TIME = '^(%d+),', READ_DECISION_ROUND = '^(%d+),%d+,(%d+),', -- time, and round
  READ_DECISIONS_HEADER = '^(%d+,%d+),(%d+) %S+(.*)$', -- stamp, rounds before, the tokens
  READ_PULL = '^([pbutTPU])(%d+)[^:/]*:?(%d*)[^/]*(.*)', -- letter, arm, group, values
  READ_TIMED = '^(%d+) (%d+)$', READ_HOLDERS = '^%d+ (%d+)$',
  READ_REQUEST_ID = '^[^:]*', -- without a job's position
  READ_TRACES = '^(%d+) (%x*)$', -- the latest decision's time, a TRACE for each call
  READ_DECISIONS_ENTRY = '^d (%d+),(%d+) %S+(.*)$', -- time, nonce, the tokens
  READ_REPORTS = '^%d+ (%d+) (%S*) (%S*)$', -- all but the time
  READ_REPORTS_SUM = '(%d+)=([^;]+);',
  READ_MEMO = '^(%d+) (%S+) ([01]) (.*)$', -- time, version and fingerprint, is whole, the answer
  READ_MARK = '^((%d+) (%d+)%-(%d+))', -- the whole mark, then its parts
  READ_BUCKET = '^(%d+) %d+ %d+ %d+$', -- first round
  -- Half-way through a merge a cell may hold only a cancel, or a sum's fall, and so be negative.
  READ_CELL = '^(%-?%d+) (%d+) (%-?%d[%d.e+-]*) (%-?%d[%d.e+-]*)$',
  READ_MERGE = '^(%d+) (%d+) (%d+)$',
  READ_LEADING_NUMBER = '^%d+', -- the time that starts a field's value; a scan's cursor

  -- With counts of one width a script can reach one arm directly, and parse thousands in one call.
  RECORD_BYTES = 59,
  ROUNDS_PER_WORD = 48, -- a bit each, in a number that Lua holds exactly
  -- A cell's kind is 1 if its decisions were uniform, + 2 × their group, + KINDS × its measure.
  UNMATCHED = 1, FIRST_GROUP = 2, LAST_GROUP = 127,
  OTHER_VALUE = 0, MOST_VALUES = 200, MISSING_VALUE = 201, -- the numbers of an attribute's values
  LEAST_WEIGHT = 0.001, -- what has faded below this is forgotten
}

-- Each arm's number as text, since formatting is slow.
protocol.numerals = setmetatable({}, {__index = function(known, arm)
  known[arm] = string.format('%d', arm)
  return known[arm]
end})

-- Ends the script, naming the key at fault. So do the readers below if their text is malformed,
-- and they must therefore run before the first write.
local function damaged(part)
  error('rubbish in ' .. part, 0)
end
protocol.damaged = damaged

-- The pattern's captures, as text.
function protocol.read(part, pattern, text)
  local first, b, c, d, e, f, g = string.match(text or '', pattern)
  return first or damaged(part), b, c, d, e, f, g
end

-- The four numbers of each of so many records, in one list.
function protocol.read_records(text, count)
  local ok, numbers = pcall(cjson.decode, '[' .. text .. '0]')
  local is_whole = ok and #text == count * protocol.RECORD_BYTES and #numbers == 4 * count + 1
  return is_whole and numbers or damaged('counts')
end

-- A cell, or none, with these {pulls, observations, sum, squares} added.
function protocol.add_to_cell(text, add)
  local pulls, observations, sum, squares =
    protocol.read('cells', protocol.READ_CELL, text or '0 0 0 0')
  return string.format(protocol.CELL,
    pulls + add[1], observations + add[2], sum + add[3], squares + add[4])
end

function protocol.read_object(part, text)
  local ok, object = pcall(cjson.decode, text)
  return ok and type(object) == 'table' and object or damaged(part)
end

function protocol.read_list(part, text)
  local list = protocol.read_object(part, text)
  return string.find(text, '^%[[%d.e+,-]*%]$') and list or damaged(part)
end

function protocol.read_number(part, text)
  local number = tonumber(text)
  return number and number > -1e30 and number < 1e30 and number or damaged(part) -- nor NaN
end

return protocol
