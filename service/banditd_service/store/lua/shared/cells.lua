-- Adds {pulls, observations, sum, sum of squares} to each of the named cells.
local function add_to_cells(names, additions)
  local old, new = redis.call('HMGET', key.cells, unpack(names)), {}
  for i, add in ipairs(additions) do
    local n, reported, sum, squares = string.match(old[i] or '0 0 0 0', '(%S+) (%S+) (%S+) (%S+)')
    new[2 * i - 1] = names[i]
    new[2 * i] = string.format('%d %d %.17g %.17g',
      n + add[1], reported + add[2], sum + add[3], squares + add[4])
  end
  redis.call('HSET', key.cells, unpack(new))
end
