-- A hash as this call has left it so far: reads see the call's own writes, which reach Redis
-- only in `save_draft`.
local function draft_of(hash)
  return {hash = hash, values = {}}
end

local function read_draft(draft, field)
  return draft.values[field] or redis.call('HGET', draft.hash, field)
end

local function save_draft(draft)
  local fields = {}
  for field, value in pairs(draft.values) do
    fields[#fields + 1] = field
    fields[#fields + 1] = value
  end
  if #fields > 0 then redis.call('HSET', draft.hash, unpack(fields)) end
end
