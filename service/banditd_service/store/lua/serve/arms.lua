-- The arms' counts, read when first needed and written back by `save_arms`.
--include shared/counts
local pulls, observations, sums = {}, {}, {}
local means = {} -- scaled, as the policy sees them
local is_active, changed = {}, {}
local default, offset, scale = settings.default, settings.offset, settings.scale

-- Each arm's number as text, since formatting is slow.
local numerals = setmetatable({}, {__index = function(known, arm)
  known[arm] = string.format('%d', arm)
  return known[arm]
end})

-- A pull is worth the default reward until its own arrives.
local function mean_of(arm)
  local n = pulls[arm]
  if n == 0 then return default end
  return (sums[arm] + (n - observations[arm]) * default) / n
end

local function rescale(arm)
  local mean = (mean_of(arm) - offset) / scale
  if settings.bounded then -- rounding may step outside the range
    if mean < 0 then mean = 0 elseif mean > 1 then mean = 1 end
  end
  means[arm] = mean
end

-- Takes in consecutive records, but keeps what this call has already counted.
local function load_arms(first, records)
  local numbers, arm = cjson.decode('[' .. records .. '0]'), first
  for i = 1, #numbers - 1, 4 do
    if not pulls[arm] then
      is_active[arm], pulls[arm] = numbers[i] == 1, numbers[i + 1]
      observations[arm], sums[arm] = numbers[i + 2], numbers[i + 3]
      rescale(arm)
    end
    arm = arm + 1
  end
end

local function load_arm(arm)
  if pulls[arm] then return end
  local start = (arm - 1) * RECORD_BYTES
  load_arms(arm, redis.call('GETRANGE', key.counts, start, start + RECORD_BYTES - 1))
end

-- Loads every arm and returns the active ones, in order.
local function load_active_arms()
  load_arms(1, redis.call('GET', key.counts))
  local active, count = {}, 0
  for arm = 1, #pulls do
    if is_active[arm] then
      count = count + 1
      active[count] = arm
    end
  end
  return active
end

local function save_arms()
  for arm in pairs(changed) do
    redis.call('SETRANGE', key.counts, (arm - 1) * RECORD_BYTES,
      string.format(RECORD, is_active[arm] and 1 or 0, pulls[arm], observations[arm], sums[arm]))
  end
end
