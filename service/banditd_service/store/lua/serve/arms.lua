-- The arms' counts, read when first needed and written back by `save_arms`.
local pulls, observations, sums = {}, {}, {}
local means = {} -- scaled, as the policy sees them
local is_active, changed = {}, {}

-- A pull is worth the default reward until its own arrives.
local function mean_of(arm)
  local n = pulls[arm]
  if n == 0 then return settings.default end
  return (sums[arm] + (n - observations[arm]) * settings.default) / n
end

local function rescale(arm)
  local mean = (mean_of(arm) - settings.offset) / settings.scale
  if settings.bounded then -- rounding may step outside the range
    if mean < 0 then mean = 0 elseif mean > 1 then mean = 1 end
  end
  means[arm] = mean
end

local function parse_arm(arm, counts)
  local active, n, reported, sum = string.match(counts, '(%d) (%d+) (%d+) (%S+)')
  is_active[arm] = active == '1'
  pulls[arm], observations[arm], sums[arm] = tonumber(n), tonumber(reported), tonumber(sum)
  rescale(arm)
end

local function load_arm(arm)
  if not pulls[arm] then parse_arm(arm, redis.call('HGET', key.counts, arm)) end
end

-- Loads every arm and returns the active ones, in order.
local function load_active_arms()
  local fields, active = redis.call('HGETALL', key.counts), {}
  for i = 1, #fields, 2 do
    local arm = tonumber(fields[i])
    if not pulls[arm] then parse_arm(arm, fields[i + 1]) end
  end
  for arm = 1, #fields / 2 do
    if is_active[arm] then active[#active + 1] = arm end
  end
  return active
end

local function save_arms()
  local fields = {}
  for arm in pairs(changed) do
    fields[#fields + 1] = string.format('%d', arm)
    fields[#fields + 1] = string.format('%d %d %d %.17g',
      is_active[arm] and 1 or 0, pulls[arm], observations[arm], sums[arm])
  end
  redis.call('HSET', key.counts, unpack(fields))
end
