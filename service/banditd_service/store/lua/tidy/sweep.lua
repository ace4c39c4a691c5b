-- Removes expired fields from one page of a hash whose values start with their time. Readers
-- check the time themselves, so this only frees memory. Says whether the pass has more pages.
local FIELDS_PER_STEP, PASSES_PER_LIFETIME = 1000, 8

local function sweep(name, lifetime)
  if redis.call('HLEN', key[name]) == 1 then return false end
  local state = redis.call('HMGET', key.meta, name .. '_cursor', name .. '_due')
  local cursor = state[1] or '0'
  if cursor == '0' and now < tonumber(state[2] or 0) then return false end

  local page = redis.call('HSCAN', key[name], cursor, 'COUNT', FIELDS_PER_STEP)
  local fields, expired = page[2], {}
  for i = 1, #fields, 2 do
    local time = string.match(fields[i + 1], '^%d+')
    if time and time + lifetime <= now then expired[#expired + 1] = fields[i] end
  end
  for i = 1, #expired, FIELDS_PER_STEP do -- a page may be longer than asked for
    redis.call('HDEL', key[name], unpack(expired, i, math.min(i + FIELDS_PER_STEP - 1, #expired)))
  end
  redis.call('HSET', key.meta, name .. '_cursor', page[1],
    name .. '_due', now + math.floor(lifetime / PASSES_PER_LIFETIME))
  return page[1] ~= '0'
end
