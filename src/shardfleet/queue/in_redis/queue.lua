-- ARGV[1] names the action, and ARGV[2] the queue. A queue is a list, beside a hash that says that it exists.
local call = redis.call
local action = ARGV[1]
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local KEEP_MS = 7 * 86400 * 1000
local DUE_DIGITS = 15 -- a delayed message begins with the time at which it is due

local function list_of(queue) return 'shardfleet:queue:' .. queue end
local list = list_of(ARGV[2])
local about, holders = list .. ':about', list .. ':holders'
local function held_by(holder) return list .. ':held:' .. holder end
local function whole(number) return string.format('%.0f', number) end

local function keep(...)
  for _, key in ipairs({...}) do call('PEXPIRE', key, KEEP_MS) end
end

-- Back to the front, in the order in which they were taken.
local function return_messages(holder, tags)
  table.sort(tags, function(a, b) return tonumber(a) > tonumber(b) end)
  for _, tag in ipairs(tags) do
    local body = call('HGET', held_by(holder), tag)
    if body then call('LPUSH', list, body) end
    call('HDEL', held_by(holder), tag)
  end
  if #tags > 0 then
    keep(list)
    call('PUBLISH', list, '')
  end
end

local function dismiss(holder)
  return_messages(holder, call('HKEYS', held_by(holder)))
  call('ZREM', holders, holder)
end

if action == 'declare' then -- ARGV[3] is its delay, and ARGV[4] the queue that it then feeds
  call('HSET', about, 'delay_ms', ARGV[3], 'feeds', ARGV[4])
  keep(about)
  return 1
end
if call('EXISTS', about) == 0 then return false end

if action == 'depth' then return call('LLEN', list) end

if action == 'purge' then return call('UNLINK', list) end

if action == 'delete' then
  for _, holder in ipairs(call('ZRANGE', holders, 0, -1)) do call('UNLINK', held_by(holder)) end
  call('UNLINK', list, about, holders)
  return call('PUBLISH', list, '')
end

if action == 'publish' then -- ARGV[3] says whether they are urgent, and the bodies follow
  local delay_ms, feeds = unpack(call('HMGET', about, 'delay_ms', 'feeds'))
  local is_delayed = delay_ms ~= '0'
  local due = is_delayed and string.format('%0' .. DUE_DIGITS .. '.0f', now + delay_ms) or ''
  local push = ARGV[3] == '1' and not is_delayed and 'LPUSH' or 'RPUSH'
  for i = 4, #ARGV do call(push, list, due .. ARGV[i]) end
  keep(list, about)
  return call('PUBLISH', is_delayed and list_of(feeds) or list, '')
end

-- 'exchange': one holder settles some messages, and takes more. It answers with the wait until a delayed message is
-- due, and then the bodies. A holder that has been given up for dead gets 0.
local A = cjson.decode(ARGV[3])
if not A.is_new and not call('ZSCORE', holders, A.holder) then return 0 end
for _, tag in ipairs(A.acks) do call('HDEL', held_by(A.holder), tag) end
return_messages(A.holder, A.returns)
if A.is_leaving then
  dismiss(A.holder)
  return 0
end
call('ZADD', holders, whole(now + A.life_ms), A.holder)

-- A holder listens on a channel of its own, so its death is seen at once.
local others = call('ZRANGE', holders, 0, -1, 'WITHSCORES')
for i = 1, #others, 2 do
  local is_listening = call('PUBSUB', 'NUMSUB', held_by(others[i]))[2] > 0
  if tonumber(others[i + 1]) < now or not is_listening then dismiss(others[i]) end
end
if not call('ZSCORE', holders, A.holder) then return 0 end

local wait_ms = -1
for _, delayed in ipairs(A.delayed) do
  local first = call('LINDEX', list_of(delayed), 0)
  while first and tonumber(string.sub(first, 1, DUE_DIGITS)) <= now do
    call('LPUSH', list, string.sub(call('LPOP', list_of(delayed)), DUE_DIGITS + 1))
    call('PUBLISH', list, '')
    first = call('LINDEX', list_of(delayed), 0)
  end
  local left = first and tonumber(string.sub(first, 1, DUE_DIGITS)) - now
  if left and (wait_ms < 0 or left < wait_ms) then wait_ms = left end
end

local bodies = A.room > 0 and call('LPOP', list, A.room) or {}
for i, body in ipairs(bodies) do call('HSET', held_by(A.holder), whole(A.next_tag + i - 1), body) end
keep(list, about, holders, held_by(A.holder))
return {wait_ms, bodies}
