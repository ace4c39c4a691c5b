-- Reads a selection's exclusions, and gives its decision a group.
--
-- Arms are compared only among decisions with the same exclusions, so each set of excluded arms
-- has cells of its own, under a small number: its group. A set keeps its group for as long as it is
-- in use, and for a period's length after that, so no period has two sets in one group. A set that
-- finds no group free is UNMATCHED, and is no evidence in comparisons.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local GROUPS_TRIED, WORK_PER_SET = 8, 30
-- A long window keeps the cells of every hour, so with this many there are only a few groups.
local MANY_CELLS, FEW_GROUPS = 200000, 4

local settings, known = experiment.settings, {}
local has_room = redis.call('HLEN', experiment.key.cells) < MANY_CELLS
local groups = has_room and settings.groups or FEW_GROUPS

local function group_for(set)
  local free
  for i = 0, math.min(GROUPS_TRIED, groups) - 1 do
    local group = protocol.FIRST_GROUP + (set + i) % groups
    local lease = experiment.get('meta', format(protocol.GROUP_FIELD, group))
    local used, its_set = protocol.read('meta', protocol.READ_TIMED, lease or '0 0')
    if tonumber(its_set) == set then return group end
    free = free or experiment.now > used + settings.group_lease and group
  end
  return free or protocol.UNMATCHED
end

local function read(set, stand_in, listed)
  local arms, group = {}, nil
  for arm in string.gmatch(listed, '%d+') do arms[tonumber(arm)] = true end
  experiment.work = experiment.work + WORK_PER_SET + #listed

  local function take_group()
    if group then return group end
    group = group_for(set)
    if group ~= protocol.UNMATCHED then
      experiment.set('meta',
        format(protocol.GROUP_FIELD, group), format(protocol.TIMED, experiment.now, set))
    end
    return group
  end

  return {arms = arms, listed = listed, stand_in = stand_in, group = take_group}
end

-- From an item to its unit, if it has one, and {arms, a set of them; listed, as text; stand_in, the
-- arm to give without a pull; group()}.
return function(item)
  local unit, set, stand_in, listed = string.match(item, protocol.READ_EXCLUDING_ITEM)
  known[listed] = known[listed] or read(tonumber(set), stand_in, listed)
  return unit ~= '' and unit, known[listed]
end
