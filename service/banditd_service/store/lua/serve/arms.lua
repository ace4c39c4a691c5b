-- The arms' counts, read when first needed and written back by `save_arms`.
local pulls, observations, sums = {}, {}, {}
local means = {} -- scaled, as the policy sees them
local numerals = {} -- each arm's number as text, since formatting is slow
local is_active, changed = {}, {}
local match, default = string.match, settings.default

-- A pull is worth the default reward until its own arrives.
local function mean_of(arm)
  local n = pulls[arm]
  if n == 0 then return default end
  return (sums[arm] + (n - observations[arm]) * default) / n
end

local function rescale(arm)
  local mean = (mean_of(arm) - settings.offset) / settings.scale
  if settings.bounded then -- rounding may step outside the range
    if mean < 0 then mean = 0 elseif mean > 1 then mean = 1 end
  end
  means[arm] = mean
end

local function parse_arm(arm, numeral, counts)
  local active, n, reported, sum = match(counts, '(.) (%d+) (%d+) (.*)')
  numerals[arm], is_active[arm] = numeral, active == '1'
  pulls[arm], observations[arm], sums[arm] = n + 0, reported + 0, sum + 0
  rescale(arm)
end

local function load_arm(arm)
  if pulls[arm] then return end
  local numeral = string.format('%d', arm)
  parse_arm(arm, numeral, redis.call('HGET', key.counts, numeral))
end

-- Loads every arm and returns the active ones, in order.
local function load_active_arms()
  local fields, active = redis.call('HGETALL', key.counts), {}
  for i = 1, #fields, 2 do
    local arm = fields[i] + 0
    if not pulls[arm] then parse_arm(arm, fields[i], fields[i + 1]) end
  end
  for arm = 1, #fields / 2 do
    if is_active[arm] then active[#active + 1] = arm end
  end
  return active
end

local function save_arms()
  local fields = {}
  for arm in pairs(changed) do
    fields[#fields + 1] = numerals[arm]
    fields[#fields + 1] = string.format('%d %d %d %.17g',
      is_active[arm] and 1 or 0, pulls[arm], observations[arm], sums[arm])
  end
  redis.call('HSET', key.counts, unpack(fields))
end
