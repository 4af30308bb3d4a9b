// E2B's JavaScript clients, against the server that the environment names.
import assert from 'node:assert/strict'
import { Sandbox as Interpreter } from '@e2b/code-interpreter'
import { Sandbox } from 'e2b'

const metadata = { 'a key': '50% + a&b' }
const sandbox = await Sandbox.create({ metadata, envs: { GREETING: 'hello' } })
await sandbox.files.write('notes/name.txt', 'world')
assert.equal((await sandbox.commands.run('echo $GREETING $(cat notes/name.txt)')).stdout, 'hello world\n')
await assert.rejects(sandbox.commands.run('exit 3'), { exitCode: 3 })
assert.deepEqual((await sandbox.files.list('notes')).map((entry) => entry.name), ['name.txt'])
assert.equal(await (await fetch(await sandbox.downloadUrl('notes/name.txt'))).text(), 'world')

let screen = ''
const onData = (bytes) => (screen += Buffer.from(bytes))
const terminal = await sandbox.pty.create({ cols: 91, rows: 17, onData })
await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(screen, /17 91/)

const sleeper = await sandbox.commands.run('sleep 600', { background: true })
await sleeper.disconnect()
assert.equal(await sandbox.pause(), true)
assert.equal(await sandbox.isRunning(), false)
const listed = await Sandbox.list({ query: { metadata, state: ['paused'] } }).nextItems()
assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId])
const again = await Sandbox.connect(sandbox.sandboxId)
assert.equal(await again.commands.kill(sleeper.pid), true)

const [fork] = await again.fork()
assert.equal(await fork.files.read('notes/name.txt'), 'world')
await again.kill()
assert.equal(await again.isRunning(), false)

const interpreter = await Interpreter.create()
await interpreter.runCode('x = 21')
assert.equal((await interpreter.runCode('x * 2')).text, '42')
const context = await interpreter.createCodeContext()
assert.equal((await interpreter.runCode('x', { context })).error.name, 'NameError')
await interpreter.kill()
console.log('done')
