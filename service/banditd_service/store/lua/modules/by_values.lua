-- Finds something for each of a decision's VALUES, and reads each such thing only once in a call.
local protocol = require('protocol')
local match = string.match

-- Takes the context of serve.lua, and what reads the thing for a SEGMENT. Returns a table from
-- VALUES to a list of things, and one from each SEGMENT that was read to its thing.
return function(context, read)
  local attributes, by_digits, by_segment = context.settings.attributes, {}, {}
  local pattern = string.rep('(%x%x)', attributes)
  for attribute = 1, attributes do
    by_digits[attribute] = setmetatable({}, {__index = function(known, digits)
      local segment = string.format(protocol.SEGMENT, attribute, digits)
      known[digits] = read(segment)
      by_segment[segment] = known[digits]
      return known[digits]
    end})
  end

  return setmetatable({}, {__index = function(known, values)
    local list = {match(values, pattern)}
    for attribute = 1, attributes do list[attribute] = by_digits[attribute][list[attribute]] end
    known[values] = list
    return list
  end}), by_segment
end
