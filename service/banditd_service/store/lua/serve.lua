-- Runs jobs of selections and of rewards, in order, as one atomic step.
--
-- A job is four arguments: "s" or "r", the key under which its answer is remembered (or ""), a
-- fingerprint of the request, and its items. The reply has an answer for each job that was
-- reached. The last may be cut short, once the call has done its share of work.
--
-- Nothing is written until every answer is known, and the first write is one that a full or
-- read-only Redis refuses, so a call takes effect whole or not at all.
--include shared/guard
--include shared/head
local settings = cjson.decode(ARGV[2])
local stamp = string.format('%d,%s', now, ARGV[3]) -- the time and this call's nonce
math.randomseed(tonumber(ARGV[4]))
local FIRST_JOB = 5

local work, WORK_PER_ITEM, WORK_PER_CALL = 0, 20, 30000 -- 1 is UCB1 scoring one arm

--include serve/drafts
local units, requests = draft_of(key.units), draft_of(key.requests)

-- A unit's latest decision, as "<time>,<nonce>,<round>,<arm>,<uniform>".
local function decision_of(unit)
  local decision = read_draft(units, unit)
  return decision and now < string.match(decision, '^%d+') + settings.unit_ttl and decision
end

--include policy
--include serve/arms
--include serve/journal
--include serve/history
--include serve/select
--include serve/reward

-- The answer to a job, whether it covers every item, and whether any item was valid.
local function run(kind, items)
  local handle, tokens, any_valid = report_reward, {'r'}, false
  if kind == 's' then
    handle, tokens = select_arm, {string.format('%s,%d %s', stamp, head.rounds, settings.odds)}
  end
  for item in string.gmatch(items, '%S+') do
    if item == 'x' then -- refused by the service; it only holds its place
      tokens[#tokens + 1] = item
    elseif work >= WORK_PER_CALL then
      return table.concat(tokens, ' '), false, any_valid
    else
      work, any_valid = work + WORK_PER_ITEM, true
      tokens[#tokens + 1] = handle(item)
    end
  end
  return table.concat(tokens, ' '), true, any_valid
end

local function run_once(kind, request, fingerprint, items)
  if request == '' then return run(kind, items) end
  local time, first_fingerprint, was_whole, answer =
    string.match(read_draft(requests, request) or '', '^(%d+) (%S+) (%d) (.*)$')
  if time and now < time + settings.request_ttl then
    if first_fingerprint ~= fingerprint then return 'reused', false end
    return answer, was_whole == '1'
  end
  local whole, any_valid
  answer, whole, any_valid = run(kind, items)
  if any_valid then
    requests.values[request] =
      string.format('%d %s %d ', now, fingerprint, whole and 1 or 0) .. answer
  end
  return answer, whole
end

local answers = {}
for job = FIRST_JOB, #ARGV, 4 do
  local answer, whole = run_once(ARGV[job], ARGV[job + 1], ARGV[job + 2], ARGV[job + 3])
  answers[#answers + 1] = answer
  if not whole or work >= WORK_PER_CALL then break end
end

if #entries > 0 then
  save_journal()
  head.save()
  save_arms()
  save_history()
  save_draft(units)
  save_draft(rewarded)
end
save_draft(requests)
if late > 0 then redis.call('HINCRBY', key.meta, 'late', late) end
return answers
