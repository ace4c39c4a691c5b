-- Turns contexts into lists of segments, and numbers each attribute's values in the order of their
-- first decisions. A segment is a table with its `name`. There is one in a call for each value, so
-- other modules keep in it what they have read for that value.
local experiment = require('experiment')
local protocol = require('protocol')
local format, match = string.format, string.match

local WORK_PER_VALUE, BYTES_PER_WORK = 5, 20

local function remembering(make)
  return setmetatable({}, {__index = function(known, key)
    known[key] = make(key)
    return known[key]
  end})
end

local function number_of(attribute, value)
  if value == '' then return protocol.MISSING_VALUE end
  if value == protocol.OTHER then return protocol.OTHER_VALUE end
  experiment.work = experiment.work + WORK_PER_VALUE + #value / BYTES_PER_WORK
  local field = format(protocol.VALUE_FIELD, attribute, value)
  local known = experiment.get('values', field)
  if known then return protocol.read_number('values', known) end
  local count = protocol.read_number('values', experiment.get('values', attribute) or 0)
  if count >= protocol.MOST_VALUES then return protocol.OTHER_VALUE end
  experiment.set('values', attribute, count + 1)
  experiment.set('values', field, count + 1)
  return count + 1
end

local attributes, by_digits, by_value = experiment.settings.attributes, {}, {}
for attribute = 1, attributes do
  by_digits[attribute] = remembering(function(digits)
    return {name = format(protocol.SEGMENT, attribute, digits), digits = digits}
  end)
  by_value[attribute] = remembering(function(value)
    return by_digits[attribute][format('%02x', number_of(attribute, value))]
  end)
end

local values_pattern, context_pattern = ('(%x%x)'):rep(attributes), ('([^,]*),'):rep(attributes)
-- A list of segments, by VALUES.
local segments_of = remembering(function(values)
  local list = {match(values, values_pattern)}
  for attribute = 1, attributes do list[attribute] = by_digits[attribute][list[attribute]] end
  return list
end)

local digits = {[0] = '/'}

-- From a CONTEXT to its VALUES. It numbers new values, so it is only for a pull.
local function values_of(text)
  local list = {match(text, context_pattern)}
  for attribute = 1, attributes do
    local segment = by_value[attribute][list[attribute]]
    list[attribute], digits[attribute] = segment, segment.digits
  end
  local values = table.concat(digits, '', 0)
  segments_of[values] = list
  return values
end

return {values_of = values_of, segments_of = segments_of}
